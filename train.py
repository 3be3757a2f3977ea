"""python train.py --config=configs/gpt_small.py [--workdir=DIR] [--config.FIELD=VALUE ...]"""

import sys

from jaxformer.cli import run

if __name__ == "__main__":
    run(["train", *sys.argv[1:]])
