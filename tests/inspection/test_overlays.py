import numpy as np
import torch

from datamodules.inspection.batch_view import view_batch
from datamodules.inspection.figures import class_colour, draw
from datamodules.preparing.viewer import Overlay, Viewer

BLACK = np.zeros((20, 40, 3), np.uint8)


def test_a_mask_is_tinted_where_it_lies_and_ignored_pixels_are_striped():
    mask = np.zeros((20, 40), np.int64)
    mask[:, 20:], mask[15:] = 1, -100
    drawn = draw(BLACK, Overlay(mask), ["a", "b"], 80)
    assert np.allclose(drawn[10, 10], 0.4 * np.array(class_colour(0)), atol=1)
    assert np.allclose(drawn[10, 70], 0.4 * np.array(class_colour(1)), atol=1)
    assert set(drawn[32:].ravel()) == {0, 128}


def test_a_box_is_outlined_where_it_lies():
    overlay = Overlay(boxes=np.array([[10.0, 2, 30, 18]]), labels=np.array([1]))
    drawn = draw(BLACK, overlay, ["a", "b"], 80)
    assert tuple(drawn[30, 20]) == tuple(drawn[30, 60]) == class_colour(1)
    assert not drawn[30, 23:58].any() and not drawn[:, :19].any()


def test_a_batch_that_is_a_list_of_images_gets_its_boxes_and_a_legend():
    class Boxes(Viewer):
        def batch_overlays(self, batch):
            return [Overlay(None, t["boxes"].numpy(), t["labels"].numpy()) for t in batch[1]]

    target = {"boxes": torch.tensor([[1.0, 1, 9, 9]]), "labels": torch.tensor([1])}
    batch = [torch.rand(3, 16, 16), torch.rand(3, 12, 20)], [target, target]
    view = view_batch(batch, "train", 8, Boxes({}, ["cat", "dog"]), ([0.0], [1.0]))
    assert [figure.caption for figure in view.figures] == ["dog", "dog"]
    assert [name for name, _ in view.legend] == ["dog"]


def test_views_are_drawn_wherever_the_batch_holds_them():
    views, y = [torch.rand(2, 3, 16, 16)] * 2, torch.tensor([1, 0])
    for batch in ((views, y), {"x": views, "y": y}):
        view = view_batch(batch, "train", 8, Viewer({}, ["cat", "dog"]), None)
        assert [figure.caption for figure in view.figures] == ["dog", "cat"]
