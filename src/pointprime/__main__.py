"""`python -m pointprime`."""

from pointprime.cli import main

if __name__ == "__main__":
    main()
