"""`compare`: a study of variants over seeds and label fractions, and its statistics."""
