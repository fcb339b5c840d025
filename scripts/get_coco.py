"""Gets COCO 2017 for the published experiment: val2017, and a seeded 5,000 images of train2017.

    python scripts/get_coco.py datasets/coco

Downloads about 2 GB. Run it again to go on after an interruption. The labels are the COCO
Consortium's (CC BY 4.0); each image keeps its Flickr licence.
"""

import argparse
import json
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from rkqat.data.samples import seeded_subset
from rkqat.download import download
from rkqat.errors import RkqatError
from rkqat.progress import progress
from rkqat.storage import write_json

SERVER = "http://images.cocodataset.org"
ARCHIVE = "annotations_trainval2017.zip"
CONNECTIONS = 8


def get_coco(root: Path, train_images: int, seed: int, server: str) -> None:
    download(f"{server}/annotations/{ARCHIVE}", root / ARCHIVE)
    for split, count in [("train2017", train_images), ("val2017", None)]:
        name = f"annotations/instances_{split}.json"
        with zipfile.ZipFile(root / ARCHIVE) as archive:
            labels = subset(json.loads(archive.read(name)), count, seed)
        if (root / name).exists() and json.loads((root / name).read_bytes()) != labels:
            raise RkqatError(f"{root / name} holds other labels. Choose an empty folder.")
        files = [f"{split}/{Path(image['file_name']).name}" for image in labels["images"]]
        with ThreadPoolExecutor(CONNECTIONS) as pool:
            fetched = pool.map(lambda file: download(f"{server}/{file}", root / file), files)
            list(progress(fetched, split, len(files)))
        write_json(root / name, labels)


def subset(labels: dict[str, Any], count: int | None, seed: int) -> dict[str, Any]:
    images = seeded_subset(sorted(labels["images"], key=lambda image: image["id"]), count, seed)
    kept = {image["id"] for image in images}
    annotations = [each for each in labels["annotations"] if each["image_id"] in kept]
    return labels | {"images": images, "annotations": annotations}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path, help="the folder to make, and to give as data.root")
    parser.add_argument("--train-images", type=int, default=5000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--server", default=SERVER, help="or a mirror with the same layout")
    try:
        get_coco(**vars(parser.parse_args()))
    except RkqatError as error:
        sys.exit(f"Error: {error}")


if __name__ == "__main__":
    main()
