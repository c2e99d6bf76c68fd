"""`python -m csi2q_jax.train`, which is `csi2q train`."""

import sys

from csi2q_jax.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
