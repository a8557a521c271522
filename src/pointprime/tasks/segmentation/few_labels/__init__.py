"""The training procedure for clouds in which only a few points are labelled."""
