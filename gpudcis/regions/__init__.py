"""Stage 3: named features for each outlined region."""
