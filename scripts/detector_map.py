"""Prints COCO's mAP of a detector, and of its emulations in INT8, on labelled photos.

    python scripts/detector_map.py PHOTOS LABELS MODEL.onnx [EMULATION.onnx ...] [--bgr] [--mean M] [--std S]

LABELS has YOLO's text files: for PHOTOS/a.jpg, a.txt has a line "class x y width height" for each object, with its
centre and size as shares of the photo. The photos are letterboxed as --resize letterbox does it. The model is a YOLOX,
YOLOv5 or YOLOv8 without NMS, for one NCHW picture. The script needs pycocotools.
"""

import argparse
import contextlib
import io
import sys
from pathlib import Path

import numpy as np
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from rewriter.execute.detections import heads, suppressed
from rewriter.execute.inputs import load_inputs
from rewriter.execute.runners import open_runner
from rewriter.execute.samples import files_in
from rewriter.frontend.load import load
from rewriter.intake.preprocessing import preprocessing_for
from rewriter.job import Job


def labelled_objects(photo, labels, frame):
    """Returns the classes and the boxes of a photo, in the pixels of a letterboxed frame of this width and height."""
    file = labels / f"{photo.stem}.txt"
    rows = np.array(file.read_text().split() if file.exists() else [], float).reshape(-1, 5)
    with Image.open(photo) as picture:
        inner = np.round(np.array(picture.size) * min(frame / picture.size))
    return rows[:, 0], np.hstack([rows[:, 1:3] * inner + (frame - inner) // 2, rows[:, 3:] * inner])


def entry(image, kind, box):
    centre, size = box[:2], box[2:]
    corner_and_size = [*(centre - size / 2).tolist(), *size.tolist()]
    return {"image_id": image, "category_id": int(kind), "bbox": corner_and_size, "area": float(size.prod())}


def mean_average_precision(objects, detections):
    """`objects` has each photo's classes and boxes, and `detections` what was found in it."""
    truths = [entry(image, *each) for image, pair in enumerate(objects) for each in zip(*pair, strict=True)]
    found = [
        entry(image, kind, box) | {"score": float(score)}
        for image, each in enumerate(detections)
        for box, score, kind in zip(*each, strict=True)
    ]
    if not found:
        return 0.0
    with contextlib.redirect_stdout(io.StringIO()):  # pycocotools narrates its work
        truth = COCO()
        truth.dataset = {
            "images": [{"id": image} for image in range(len(objects))],
            "categories": [{"id": kind} for kind in sorted({each["category_id"] for each in truths})],
            "annotations": [each | {"id": number, "iscrowd": 0} for number, each in enumerate(truths, 1)],
        }
        truth.createIndex()
        evaluation = COCOeval(truth, truth.loadRes(found), "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return 100 * evaluation.stats[0]


def main(argv):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("photos", type=Path)
    parser.add_argument("labels", type=Path)
    parser.add_argument("models", type=Path, nargs="+")
    parser.add_argument("--bgr", action="store_true")
    parser.add_argument("--mean", type=float, default=0)
    parser.add_argument("--std", type=float, default=1)
    args = parser.parse_args(argv)
    job, first = (
        Job.of({"mean": args.mean, "std": args.std, "bgr": args.bgr, "resize": "letterbox"}),
        load(args.models[0]),
    )
    photos = list(files_in(args.photos))
    feeds = load_inputs(args.photos, first, {}, preprocessing_for(first, job, {}, is_cut=False))
    if len(feeds) != len(photos):
        parser.error(f"{args.photos} must hold nothing but photos, and the model must take one at a time")
    ((*_, height, width),) = (x.shape for x in feeds[0].values())
    objects = [labelled_objects(photo, args.labels, np.array([width, height])) for photo in photos]
    head = None
    for model in args.models:
        outputs = list(map(open_runner(load(model)).infer, feeds))
        examples = {name: [each[name] for each in outputs] for name in outputs[0]}
        if not (head := head or next(heads(examples, [height, width]), None)):
            parser.error(f"{model} has no output that is known to hold boxes")
        detections = [suppressed(boxes[0], scores[0]) for boxes, scores in map(head.decode, outputs)]
        print(f"{model}: {mean_average_precision(objects, detections):.1f} mAP", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
