"""Name what a picture shows, with ResNet-18 and weights trained on ImageNet.

pip install huggingface_hub pillow
python examples/classify_picture.py photo.jpg
"""

import argparse
import json
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps

import pmlang as pm

MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def prepared(path):
    picture = ImageOps.fit(ImageOps.exif_transpose(Image.open(path)).convert("RGB"), (224, 224))
    return ((np.asarray(picture, np.float32) / 255 - MEAN) / STD).transpose(2, 0, 1)[None]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("picture")
    parser.add_argument("--target", default="auto")
    arguments = parser.parse_args()

    graph = pm.models.resnet18(weights=hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    with graph:
        pm.softmax(graph["output"], pm.output("probabilities"), axis=1)
    classify = pm.compile(graph, outputs=["probabilities"], target=arguments.target)
    probabilities = classify(input=prepared(arguments.picture))["probabilities"][0]

    names = json.loads(Path(hf_hub_download("microsoft/resnet-50", "config.json")).read_bytes())["id2label"]
    for best in np.argsort(-probabilities)[:5]:
        print(f"{probabilities[best]:6.1%}  {names[str(best)]}")


if __name__ == "__main__":
    main()
