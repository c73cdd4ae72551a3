import json
from types import SimpleNamespace

import pytest
import torch
import transformers
from PIL import Image

from poseadapter.annotators.detector import ClosedSetDetector, load_detector
from poseadapter.annotators.matching import match_detections
from poseadapter.errors import PoseAdapterError
from poseadapter.io.images import open_image
from poseadapter.layout.geometry import compute_box_iou

WORDS = ["red", "blue", "car", "dog", "lap", "##top", "st", "bernard"]
IMAGE = Image.effect_mandelbrot((96, 64), (-2, -1, 1, 1), 20).convert("RGB")


@pytest.fixture(scope="module")
def grounding_directory(tmp_path_factory):
    """A random Grounding DINO. Its special tokens have BERT's ids, which the model's text masks rely on."""
    names = {0: "[PAD]", 100: "[UNK]", 101: "[CLS]", 102: "[SEP]", 103: "[MASK]", 1012: ".", 1029: "?"}
    names |= dict(enumerate(WORDS, 1030))
    tokenizer = transformers.BertTokenizer(vocab={names.get(i, f"[unused{i}]"): i for i in range(max(names) + 1)})
    torch.manual_seed(0)
    config = transformers.GroundingDinoConfig(
        backbone_config=transformers.SwinConfig(embed_dim=8, depths=[1] * 4, num_heads=[1] * 4, out_indices=[2, 3, 4]),
        text_config={"vocab_size": 1040, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2},
        d_model=32,
        encoder_layers=1,
        decoder_layers=2,
        encoder_ffn_dim=32,
        decoder_ffn_dim=32,
        num_queries=6,
        max_text_len=12,
    )
    directory = tmp_path_factory.mktemp("models") / "grounding"
    transformers.GroundingDinoForObjectDetection(config).save_pretrained(directory)
    images = transformers.GroundingDinoImageProcessor(size={"shortest_edge": 128, "longest_edge": 192})
    transformers.GroundingDinoProcessor(images, tokenizer).save_pretrained(directory)
    return directory


def override_outputs(detector, queries):
    """Overwrite the model's output for each of `queries`, a list of (cxcywh box, {token: score})."""

    def patch_outputs(_model, _args, inputs, output):
        output.logits.fill_(-20)
        for row, ids in enumerate(inputs["input_ids"].tolist()):
            tokens = detector.processor.tokenizer.convert_ids_to_tokens(ids)
            for query, (box, scores) in enumerate(queries):
                output.pred_boxes[row, query] = torch.tensor(box)
                for position, token in enumerate(tokens):
                    if token in scores:
                        output.logits[row, query, position] = torch.tensor(scores[token]).logit()

    detector.model.register_forward_hook(patch_outputs, with_kwargs=True)


def summarise_detections(detections):
    return [(detection.label, detection.box, round(detection.score, 2)) for detection in detections]


def test_grounding_dino_returns_full_labels_clipped_boxes_and_no_duplicates(grounding_directory):
    detector = load_detector(str(grounding_directory), "cpu")
    override_outputs(
        detector,
        [
            ((0.2, 0.5, 0.2, 0.4), {"car": 0.9}),
            ((0.2, 0.5, 0.21, 0.4), {"red": 0.8}),  # the same car again
            ((0.9, 0.5, 0.4, 0.2), {"##top": 0.7}),  # half a word, and past the edge
            ((0.5, 0.5, 0.2, 0.2), {"bernard": 0.6, "car": 0.2}),
            ((0.5, 0.1, 0.1, 0.1), {".": 0.99, "[CLS]": 0.99, "[SEP]": 0.99}),
        ],
    )
    first, second, third = detector.detect([IMAGE] * 3, [["Red car", "St. Bernard", "laptop"], ["laptop"], []])
    assert summarise_detections(first) == [
        ("Red car", (0.1, 0.3, 0.3, 0.7), 0.9),
        ("laptop", (0.7, 0.4, 1.0, 0.6), 0.7),
        ("St. Bernard", (0.4, 0.4, 0.6, 0.6), 0.6),
    ]
    assert summarise_detections(second) == [("laptop", (0.7, 0.4, 1.0, 0.6), 0.7)]
    assert third == []
    assert detector.name == "grounding"


def test_out_of_vocabulary_labels_are_rejected(grounding_directory):
    detector = load_detector(str(grounding_directory), "cpu")
    detector.check_labels(["Red_car!", "laptop \N{DOG FACE}"])
    with pytest.raises(PoseAdapterError, match="cannot read 'red 椅', '鸭', '🐶': "):
        detector.detect([IMAGE], [["dog", "鸭", "red 椅", "🐶"]])


def test_labels_beyond_text_limit_use_separate_forward_pass(grounding_directory):
    detector = load_detector(str(grounding_directory), "cpu")
    override_outputs(detector, [((0.5, 0.5, 0.2, 0.2), {"dog": 0.9})])
    (detections,) = detector.detect([IMAGE], [["red car", "blue car", "red laptop", "blue laptop", "dog"]])
    assert [item.label for item in detections] == ["dog"]


def test_grounding_boxes_and_scores_match_transformers_post_processing(grounding_directory):
    detector = load_detector(str(grounding_directory), "cpu", threshold=0)
    inputs = detector.processor(images=[IMAGE], text=[["dog"]], return_tensors="pt")
    with torch.no_grad():
        outputs = detector.model(**inputs)
    outputs.logits[..., [0, 2, 3]] = -torch.inf  # the stock score also counts the start, stop and end tokens
    (expected,) = detector.processor.post_process_grounded_object_detection(outputs, threshold=0)
    best = detector.detect([IMAGE], [["dog"]])[0][0]
    assert best.score == pytest.approx(expected["scores"].max().item(), rel=1e-4)
    assert list(best.box) == pytest.approx(
        expected["boxes"][expected["scores"].argmax()].clamp(0, 1).tolist(), abs=1e-4
    )


def test_owlv2_boxes_are_normalised_to_unpadded_image(tmp_path):
    letters = {f"{c}{end}": None for c in "abcdefghijklmnopqrstuvwxyz" for end in ("", "</w>")}
    vocabulary = {token: i for i, token in enumerate(["!", *letters, "<|startoftext|>", "<|endoftext|>"])}
    tokenizer = transformers.CLIPTokenizer(vocab=vocabulary, merges=[], pad_token="!", model_max_length=16)
    small = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Owlv2Config(
        text_config=small, vision_config={**small, "image_size": 32, "patch_size": 16}, projection_dim=16
    )
    transformers.Owlv2ForObjectDetection(config).save_pretrained(tmp_path)
    images = transformers.Owlv2ImageProcessor(size={"height": 32, "width": 32})
    transformers.Owlv2Processor(images, tokenizer).save_pretrained(tmp_path)
    detector = load_detector(str(tmp_path), "cpu")

    def patch_outputs(_model, _args, output):
        output.logits.fill_(-20)
        output.logits[0, 0, 1] = 0
        output.pred_boxes[0, 0] = torch.tensor([0.5, 0.25, 0.5, 0.25])

    detector.model.register_forward_hook(patch_outputs)
    (detections,) = detector.detect([Image.new("RGB", (80, 40))], [["car", "dog"]])
    assert summarise_detections(detections) == [("dog", (0.25, 0.25, 0.75, 0.75), 0.5)]


@pytest.mark.parametrize(
    ("label", "expected_class"),
    [
        ("dog", "dog"),
        ("a hot dog", "hot dog"),
        ("An orange bus", "bus"),
        ("a man riding a bike", "person"),
        ("a dog beside a bus", "dog"),
        ("bike", "bicycle"),
        ("business", None),
    ],
)
def test_closed_set_detector_parses_class_from_caption(label, expected_class):
    names = ["N/A", "dog", "hot dog", "orange", "bus", "person", "bicycle"]
    model = SimpleNamespace(config=SimpleNamespace(id2label=dict(enumerate(names))), eval=lambda: model)
    detector = ClosedSetDetector("detr", model, None)
    if expected_class:
        assert names[detector._find_class_index(label)] == expected_class
    else:
        with pytest.raises(PoseAdapterError, match=r"cannot find 'business'.*bicycle, bus"):
            detector.detect([IMAGE], [[label]])


def test_non_detector_directory_raises_load_error(tmp_path):
    transformers.BertConfig().save_pretrained(tmp_path)
    with pytest.raises(PoseAdapterError, match=r"The detector .* could not be loaded"):
        load_detector(str(tmp_path), "cpu")


@pytest.mark.slow
def test_detr_detections_match_coco_annotations(shared):
    coco = json.loads((shared / "data/coco/annotations/instances_val2017.json").read_text())
    image = open_image(shared / "data/coco/val2017/000000219578.jpg")
    names = {category["id"]: category["name"] for category in coco["categories"]}
    ground_truth = [
        (
            names[item["category_id"]],
            (x / image.width, y / image.height, (x + w) / image.width, (y + h) / image.height),
        )
        for item in coco["annotations"]
        for x, y, w, h in [item["bbox"]]
        if item["image_id"] == 219578 and names[item["category_id"]] in ("cat", "dog")
    ]
    (detections,) = load_detector("facebook/detr-resnet-50", "cpu").detect([image], [["cat", "dog"]])
    ious = [
        compute_box_iou(box, match.box)
        for (_, box), match in zip(ground_truth, match_detections(ground_truth, detections), strict=True)
    ]
    assert len(ious) == 2
    assert min(ious) > 0.8
