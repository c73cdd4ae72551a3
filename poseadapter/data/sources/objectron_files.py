"""Decoding of Objectron's protobuf annotations and videos."""

from collections.abc import Collection, Iterator
from functools import cache
from pathlib import Path
from typing import Any

import av
from google.protobuf import descriptor_pb2, descriptor_pool, message, message_factory
from PIL.Image import Image

from poseadapter.errors import PoseAdapterError

# The fields that the reader uses, as name: (number, type). A star marks a repeated one. Protobuf skips the rest.
_MESSAGES = {
    "Sequence": {"objects": (1, "*Object"), "frames": (2, "*Frame")},
    "Object": {"id": (1, "int32"), "category": (2, "string")},
    "Frame": {"annotations": (2, "*Annotation"), "camera": (3, "Camera")},
    "Annotation": {"object_id": (1, "int32"), "keypoints": (2, "*Keypoint"), "visibility": (3, "float")},
    "Keypoint": {"id": (1, "int32"), "point_3d": (2, "Point"), "point_2d": (3, "Point")},
    "Point": {"x": (1, "float"), "y": (2, "float"), "z": (3, "float")},
    "Camera": {"view_matrix": (9, "*float")},
}


@cache
def build_sequence_class() -> Any:
    """Build the annotation message class at run time, so that no generated code is tied to a protobuf release."""
    file = descriptor_pb2.FileDescriptorProto(name="objectron.proto", syntax="proto3")
    for name, fields in _MESSAGES.items():
        message_type = file.message_type.add(name=name)
        for key, (number, type_spec) in fields.items():
            type_name = type_spec.removeprefix("*")
            entry = message_type.field.add(name=key, number=number)
            entry.label = entry.LABEL_OPTIONAL if type_name == type_spec else entry.LABEL_REPEATED
            entry.type = entry.TYPE_MESSAGE if type_name in _MESSAGES else getattr(entry, f"TYPE_{type_name.upper()}")
            if type_name in _MESSAGES:
                entry.type_name = type_name
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Sequence"))


def read_sequence(path: Path) -> Any:
    """Parse the objects and frames of the clip annotation at `path`."""
    try:
        sequence = build_sequence_class().FromString(path.read_bytes())
    except message.DecodeError:
        sequence = None
    if sequence is None or not sequence.frames:
        raise PoseAdapterError(f"{path} is truncated, or is not an Objectron annotation. Download it again.")
    return sequence


def decode_video_frames(path: Path, frame_indices: Collection[int], labelled_count: int) -> Iterator[tuple[int, Image]]:
    """Yield (index, image) for `frame_indices` in sensor orientation, without applying the file's rotation tag.

    Frames are counted, because seeking by timestamp can return an adjacent frame. A video with fewer than
    `labelled_count` frames raises an error, since its labels may be misaligned.
    """
    truncation_message = f"{path} has fewer frames than the {labelled_count} that are labelled. Download it again."
    try:
        with path.open("rb") as file, av.open(file, "r", format="mov") as container:
            stream = container.streams.video[0]
            stream.codec_context.thread_type = "AUTO"
            if 0 < stream.frames < labelled_count:
                raise PoseAdapterError(truncation_message)
            for frame_index, frame in enumerate(container.decode(stream)):
                if frame_index in frame_indices:
                    yield frame_index, frame.to_image()
                if frame_index == max(frame_indices):
                    return
    except av.FFmpegError, IndexError:
        raise PoseAdapterError(f"{path} cannot be read as a video. Download it again.") from None
    raise PoseAdapterError(truncation_message)
