"""Generate images from layouts: python scripts/sample.py layout.json"""

from poseadapter.cli.app import main

if __name__ == "__main__":
    main("sample")
