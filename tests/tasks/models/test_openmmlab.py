"""The eight published architectures with random weights, whose scores mean nothing beyond that the path works."""

import importlib.util
import pickle
import re
import runpy
import sys
from collections import OrderedDict
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest
import torch
import yaml
from PIL import Image
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

import quantlib as ql
from quantlib_tasks.data.cityscapes import CLASS_NAMES
from quantlib_tasks.data.splits import Sample, Splits
from quantlib_tasks.detection import Detection
from quantlib_tasks.errors import Unavailable
from quantlib_tasks.models import mmcv_ops, openmmlab, openmmlab_weights
from quantlib_tasks.segmentation import Segmentation

from ..vision_support import CPU, batches, configure, evaluate, local, write_image, write_label

if not (importlib.util.find_spec("mmdet") and importlib.util.find_spec("mmseg")):
    pytest.skip("needs the openmmlab extra", allow_module_level=True)

PUBLISHED = {"retinanet": 36.5, "faster_rcnn": 37.4, "yolox_l": 49.4}
PUBLISHED |= {"deeplabv3": 79.09, "pspnet": 77.85, "unet": 69.10, "segformer": 76.54}
MODELS = [*PUBLISHED, "yolox_m"]
SMALL_OVERRIDES = {
    "faster_rcnn": ["+model.overrides.model.test_cfg.rpn.max_per_img=20"],
    "segformer": ["+model.overrides.model.test_cfg={crop_size:[32,32],stride:[24,24]}"],
}


def package_of(cfg):
    return "mmdet" if cfg.model.task == "detection" else "mmseg"


def training_logs():
    """What mmengine saves beside the weights."""
    from mmengine.config import ConfigDict
    from mmengine.logging import MessageHub

    hub = MessageHub("checkpoint")
    hub.update_scalar("train/loss", 0.5)
    hub.update_info("best_score", np.float64(0.4))
    meta = {"epoch": 12, "CLASSES": ("a", "b"), "PALETTE": np.zeros((2, 3), np.uint8), "cfg": ConfigDict(seed=0)}
    return {"meta": meta, "message_hub": hub.state_dict()}


def as_megvii(model):
    """The same layers in the module tree of Megvii's YOLOX."""

    def copied(module):
        names = {"main_conv": "conv1", "short_conv": "conv2", "final_conv": "conv3", "blocks": "m"}
        children = {names.get(name, name): copied(child) for name, child in module.named_children()}
        return nn.Sequential(OrderedDict(children)) if children else module

    def tree(**children):
        return nn.ModuleDict({name: copied(child) for name, child in children.items()})

    base, neck, head = model.backbone, model.neck, model.bbox_head
    return tree(
        backbone=tree(
            backbone=tree(stem=base.stem, dark2=base.stage1, dark3=base.stage2, dark4=base.stage3, dark5=base.stage4),
            **dict(zip(("lateral_conv0", "reduce_conv1"), neck.reduce_layers, strict=True)),
            **dict(zip(("C3_p4", "C3_p3"), neck.top_down_blocks, strict=True)),
            **dict(zip(("bu_conv2", "bu_conv1"), neck.downsamples, strict=True)),
            **dict(zip(("C3_n3", "C3_n4"), neck.bottom_up_blocks, strict=True)),
        ),
        head=tree(
            stems=neck.out_convs,
            **{f"{kind}_convs": getattr(head, f"multi_level_{kind}_convs") for kind in ("cls", "reg")},
            **{f"{kind}_preds": getattr(head, f"multi_level_conv_{kind}") for kind in ("cls", "reg", "obj")},
        ),
    )


def save_official(cfg, path):
    """Save random weights as the model's published file has them, and return those that inference needs."""
    torch.manual_seed(0)
    model = openmmlab.build_untrained(package_of(cfg), openmmlab.read_config(package_of(cfg), cfg.model))
    for module in model.modules():
        if isinstance(module, _BatchNorm):  # statistics that keep the signal in range, and give folding work to do
            nn.init.uniform_(module.running_var, 1.5, 2.5)
            nn.init.normal_(module.running_mean, std=0.05)
    if cfg.model.label == "faster_rcnn":
        nn.init.constant_(model.roi_head.bbox_head.fc_cls.bias[:1], 5)  # a softmax over 81 is never confident
    if cfg.model.label.startswith("yolox"):
        for objectness in model.bbox_head.multi_level_conv_obj:
            nn.init.constant_(objectness.bias, 2)
    weights = model.state_dict()
    if cfg.model.label == "yolox_m":
        torch.save({"start_epoch": 300, "model": as_megvii(model).state_dict(), "amp": None}, path)
    else:
        training_only = {"auxiliary_head.conv_seg.bias": torch.zeros(19), "ema_neck_weight": torch.zeros(1)}
        is_zip = "_2020" not in cfg.model.url  # the older files predate torch's zip format
        stored = {**training_logs(), "state_dict": {**weights, **training_only}}
        torch.save(stored, path, _use_new_zipfile_serialization=is_zip)
    return weights


def make_task(name, folder, *overrides):
    cfg = configure(f"model={name}", "+model.resize=[64,64]", *SMALL_OVERRIDES.get(name, ()), *overrides)
    path = folder / cfg.model.url.rpartition("/")[2]
    weights = save_official(cfg, path)
    calibration = [Sample(write_image(folder / "calibration.png", 100, 50, seed=1))]
    image = write_image(folder / "frame.png", 100, 50)
    if cfg.model.task == "detection":
        splits = Splits("coco", calibration, [Sample(image, ((1, 10, 10, 30, 30, False),))], ("", "person"))
        task = Detection(cfg, local(path), splits, CPU)
    else:
        label = write_label(folder / "label.png", np.arange(5000).reshape(50, 100) % 34)
        task = Segmentation(
            cfg, local(path), Splits("cityscapes", calibration, [Sample(image, label)], CLASS_NAMES), CPU
        )
    path.unlink()  # hundreds of megabytes
    torch.testing.assert_close(task.model.state_dict(), weights, rtol=0, atol=0)
    return task


def layers_that_run(task, batch):
    names, handles = set(), []
    for name, module in task.model.named_modules():
        layers = [name] if isinstance(module, nn.Conv2d | nn.Linear) else []
        if isinstance(module, nn.MultiheadAttention):  # it uses its projections' weights without calling them
            width = module.embed_dim
            layers = [f"{name}.out_proj", *(f"{name}.in_proj[{i * width}:{(i + 1) * width}]" for i in range(3))]
        handles.append(module.register_forward_hook(lambda *_, layers=layers: names.update(layers)))
    task.predict(task.model, batch)
    for handle in handles:
        handle.remove()
    return names


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_end_to_end(name, tmp_path):
    task = make_task(name, tmp_path)
    (batch,) = batches(task, task.splits.evaluation)
    float_scores = evaluate(task)
    assert float_scores["agreement"] == 100 and float_scores.get("kl", 0) == 0
    if isinstance(task, Detection):
        found = task.predict(task.model, batch)[0].detections
        assert found[found.scores > 0.3].boxes[:, 2:].min(1).max() > 1
        assert task.protocol["nms"] in ("torchvision", "mmcv")

    calibration = ql.calibrate(task.model, batches(task, task.splits.calibration), forward=task.calibrate_on, rows=32)
    plan = ql.select(calibration, "all_mixed")
    quantized = ql.apply(task.model, plan)
    assert layers_that_run(task, batch) == set(plan.to_frame().layer)
    assert all(module.running_var is None for module in quantized.modules() if isinstance(module, _BatchNorm))

    scores = evaluate(task, quantized)
    assert list(scores) == list(float_scores) and np.isfinite(list(scores.values())).all()
    if isinstance(task, Detection):
        assert scores["agreement"] > 10
        assert not np.array_equal(task.predict(quantized, batch)[0].detections.scores, found.scores)
    else:
        assert scores["kl"] > 0 and scores["agreement"] > 50


@pytest.mark.parametrize("name", PUBLISHED)
def test_configs_name_the_published_checkpoints(name):
    cfg = configure(f"model={name}")
    folder = Path(importlib.util.find_spec(package_of(cfg)).origin).parent / ".mim/configs" / cfg.model.name
    entries = yaml.load(next(folder.parent.glob("metafile.y*ml")).read_text(), yaml.CSafeLoader)["Models"]
    entry = next(entry for entry in entries if entry.get("Weights") == cfg.model.url)
    metrics = (entry["Results"][0] if isinstance(entry["Results"], list) else entry["Results"])["Metrics"]
    assert entry["Config"] == f"configs/{cfg.model.name}"
    assert metrics.get("box AP", metrics.get("mIoU")) == PUBLISHED[name]


@pytest.mark.parametrize(
    ("name", "size"), [("retinanet", [1333, 800]), ("yolox_l", [640, 640]), ("unet", [2048, 1024])]
)
def test_preprocessing_equals_the_packages_own(name, size, tmp_path):
    cfg = configure(f"model={name}")
    package, path = package_of(cfg), write_image(tmp_path / "frame.png", 200, 100)
    config = openmmlab.read_config(package, cfg.model)
    pipeline = openmmlab.read_pipeline(package, config)
    item = {"img_path": str(path), "img_id": 0}
    for options in config.test_dataloader.dataset.pipeline:
        if options.type != "LoadAnnotations":
            item = openmmlab._build(package, "TRANSFORMS", options)(item)
    expected = openmmlab._build(package, "MODELS", config.model.data_preprocessor)({k: [v] for k, v in item.items()})
    batch = pickle.loads(pickle.dumps(pipeline))([Image.open(path)])
    assert torch.equal(batch["pixels"], expected["inputs"])
    assert batch["metadata"][0]["scale_factor"] == item["data_samples"].scale_factor
    assert pipeline.protocol()["input_size"] == size


def test_segformer_slides_its_published_windows():
    config = openmmlab.read_config("mmseg", configure("model=segformer").model)
    protocol = openmmlab.read_pipeline("mmseg", config).protocol()
    assert protocol["test_cfg"] == {"mode": "slide", "crop_size": (1024, 1024), "stride": (768, 768)}


def test_a_checkpoint_cannot_run_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    torch.save({"meta": Payload(), "state_dict": {"weight": torch.ones(1)}}, tmp_path / "model.pth")
    with pytest.raises(ValueError, match=r"model\.pth is not a file of plain weights"):
        openmmlab_weights.read(tmp_path / "model.pth")
    assert not (tmp_path / "ran").exists()


def test_logs_from_numpy_1_load_and_leave_torch_as_strict_as_before(tmp_path):
    path = tmp_path / "model.pth"
    torch.save({**training_logs(), "state_dict": {"weight": torch.ones(1)}}, path, _use_new_zipfile_serialization=False)
    path.write_bytes(path.read_bytes().replace(b"numpy._core", b"numpy.core"))
    assert openmmlab_weights.read(path) == {"weight": 1}
    with pytest.raises(pickle.UnpicklingError):
        torch.load(path, weights_only=True)


def test_bad_input_is_refused(tmp_path):
    torch.save({"state_dict": {"weight": torch.ones(1)}}, tmp_path / "other.pth")
    arguments = local(tmp_path / "other.pth"), Splits("", [], [Sample(None)]), CPU
    with pytest.raises(ValueError, match=r"other\.pth does not fit the model"):
        Segmentation(configure("model=segformer"), *arguments)
    with pytest.raises(ValueError, match=r"Did you mean yolox/yolox_l_8xb8-300e_coco\.py"):
        Detection(configure("model=yolox_l", "model.name=yolox/yolox_l_8xb8-300e_coco"), *arguments)
    with pytest.raises(ValueError, match="dtype=float32"):
        Detection(configure("model=yolox_l", "dtype=float16"), *arguments)


@pytest.mark.parametrize(
    ("error", "advice"),
    [
        (ModuleNotFoundError("No module named 'mmcv'", name="mmcv"), "pip install 'quantlib-fp8[openmmlab]'"),
        (ImportError("libGL.so.1: cannot open shared object file: No such file"), "opencv-python-headless"),
    ],
)
def test_a_missing_dependency_gives_one_line_with_the_command(monkeypatch, error, advice):
    def fail(name):
        raise error

    monkeypatch.setattr(importlib, "import_module", fail)
    with pytest.raises(Unavailable, match=rf"\A.*{re.escape(advice)}\Z"):
        openmmlab.require.__wrapped__("mmdet")


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
def test_the_tasks_import_without_the_extra(monkeypatch):
    extra = ("mmcv", "mmengine", "mmdet", "mmseg", "cv2")
    for name in [*extra, *(name for name in sys.modules if name.partition(".")[0] in extra)]:
        monkeypatch.setitem(sys.modules, name, None)
    for name in ("detection", "segmentation", "models.segmenters", "models.mmcv_ops", "models.openmmlab_weights"):
        assert runpy.run_module(f"quantlib_tasks.{name}")["__doc__"]
    with pytest.raises(Unavailable, match="pip install"):
        runpy.run_module("quantlib_tasks.models.openmmlab")["require"]("mmdet")


def test_a_compiled_mmcv_is_preferred(monkeypatch):
    compiled = ModuleType("mmcv._ext")
    monkeypatch.setitem(sys.modules, "mmcv._ext", compiled)
    assert mmcv_ops.provide() == "mmcv"
    assert sys.modules["mmcv._ext"] is compiled


def test_mmcv_operators_give_known_answers():
    openmmlab.require("mmdet")
    from mmcv import ops

    boxes, scores = torch.tensor([[0.0, 0, 2, 2], [1, 0, 3, 2], [9, 9, 11, 11]]), torch.tensor([0.8, 0.9, 0.1])
    assert ops.nms(boxes, scores, 0.4)[1].tolist() == [1, 0, 2]  # the first two overlap by 1/3
    assert ops.nms(boxes, scores, 0.4, offset=1)[1].tolist() == [1, 2]  # and by 1/2 with inclusive corners
    ramp = torch.arange(8.0).expand(1, 1, 8, 8).contiguous()
    pooled = ops.RoIAlign((1, 2), spatial_scale=0.5)(ramp, torch.tensor([[0.0, 4, 4, 12, 8]]))
    assert pooled.tolist() == [[[[2.5, 4.5]]]]
    if mmcv_ops.provide() == "torchvision":
        with pytest.raises(ValueError, match="softnms, which only a compiled mmcv has"):
            ops.soft_nms(boxes, scores)
