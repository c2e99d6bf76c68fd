"""TFDS builders. Importing one of these modules registers its builders with TFDS."""
