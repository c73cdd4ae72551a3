"""Train an adapter: accelerate launch scripts/train.py data.root=DIR output_dir=DIR"""

from poseadapter.cli.app import main

if __name__ == "__main__":
    main("train")
