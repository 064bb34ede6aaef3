import warnings

import numpy as np
import pytest
import torch
from fastai.vision import all as fv
from pictures import SPLIT, animal, box_labels, boxes_of, conv_net, mask_of, numbers_in
from support import quiet

from fastai_dynsample import AugmentIf, SampleTransform, TrackSamples, UnreducedLoss


def flip_evens():
    return AugmentIf(fv.Flip(p=1), when=lambda s: (s.seen > 0) & (np.arange(s.n) % 2 == 0))


def learner(files, tfms, blocks=(fv.CategoryBlock,), get_y=animal, **kwargs):
    block = fv.DataBlock((fv.ImageBlock, *blocks), get_y=get_y, n_inp=1, splitter=SPLIT, batch_tfms=tfms)
    return quiet(fv.Learner(block.dataloaders(files, bs=8, num_workers=0), conv_net(3), **kwargs))


def test_only_chosen_rows_change_and_masks_and_boxes_move_with_them(files):
    normalize, seen = fv.Normalize.from_stats([0.5] * 3, [0.25] * 3), []
    box_block = fv.TransformBlock(fv.TensorBBox.create, fv.PointScaler, dls_kwargs={"before_batch": pad_beside_mask})
    blocks, get_y = (fv.MaskBlock(), box_block, fv.BBoxLblBlock), [mask_of, boxes_of, box_labels]
    learn = learner(
        files, [normalize, flip_evens()], blocks, get_y, loss_func=UnreducedLoss(lambda pred, *yb: pred.square().mean())
    )
    names = [type(t).__name__ for t in learn.dls.train.after_batch.fs]
    assert names.index("IntToFloatTensor") < names.index("AugmentIf") < names.index("Normalize")
    still = torch.tensor(mask_of(None)).long()

    def check(cb):
        masks, boxes, _ = cb.yb
        for row in range(len(masks)):
            flipped = cb.training and cb.epoch == 1 and int(cb.learn.sample_idx[row]) % 2 == 0
            expected = (still.flip(1) if flipped else still).to(masks.device)
            assert torch.equal(masks[row], expected)
            torch.testing.assert_close(cb.x[row, 1], expected * 4.0 - 2, atol=1e-3 * flipped, rtol=0)
            assert boxes[row, 0].tolist() == pytest.approx(
                [0.25, -0.75, 0.875, 0] if flipped else [-0.875, -0.75, -0.25, 0], abs=1e-4
            )
            seen.append(flipped)

    watcher = fv.Callback(before_batch=check)
    watcher.order = 20
    learn.fit(2, cbs=[TrackSamples(), watcher])
    assert sum(seen) == 20


def pad_beside_mask(items):
    padded = fv.bb_pad([(image, boxes, labels) for image, _, boxes, labels in items])
    return [(image, item[1], boxes, labels) for item, (image, boxes, labels) in zip(items, padded)]


def test_the_condition_follows_the_loss(files):
    track, changed = TrackSamples(), []
    learn = learner(files, [AugmentIf(fv.Flip(p=1), when=lambda s: s.loss < 1.1)])

    def check(cb):
        if cb.training:
            changed.extend(flipped := (cb.x[:, 1, 4, 12] > 0.5).tolist())
            assert flipped == (track.stats.loss[cb.learn.sample_idx] < 1.1).tolist()

    learn.fit(4, 0.03, cbs=[track, fv.Callback(before_batch=check)])
    assert 0 < sum(changed) < 120


def test_outside_training_it_is_silent_and_does_nothing(files):
    learn = learner(files, [AugmentIf(fv.aug_transforms(), when=lambda s: s.seen >= 0), fv.Normalize()])
    learn.fit(1, cbs=TrackSamples())
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message="AugmentIf")
        assert len(learn.dls.train.one_batch()[0][:, 1].unique(dim=0)) == 1
        learn.dls.show_batch()
        learn.lr_find(num_it=8, show_plot=False, suggest_funcs=None)
        torch.testing.assert_close(learn.tta(n=1)[0], learn.get_preds()[0])
        learn.export("model.pkl")
        loaded = fv.load_learner("model.pkl")
        assert torch.equal(loaded.predict(files[0])[2], learn.predict(files[0])[2])
    assert loaded.dls.train.after_batch.augment_if._chosen is None
    with pytest.raises(RuntimeError, match="AugmentIf would do nothing.*TrackSamples"):
        learn.fit(1)


def test_a_subclass_knows_its_samples(files):
    class Check(SampleTransform):
        rows = 0

        def encodes(self, x: fv.TensorImage):
            assert numbers_in(x) == [int(self.stats.to_df()["item"][i].stem) for i in self.idx.tolist()]
            self.rows += len(x)
            return x

    learner(files, [check := Check()]).fit(1, cbs=TrackSamples())
    assert check.rows == 40


@pytest.mark.parametrize("make, message", [
    (lambda: AugmentIf(fv.aug_transforms(size=8), when=lambda s: s.seen >= 0), "changed the shape"),
    (lambda: AugmentIf(fv.Flip(), when=lambda s: s.loss), "`when`"),
    (lambda: AugmentIf(fv.Flip(), when=0.1), "`when`"),
    (lambda: AugmentIf([fv.Flip(), fv.RandomErasing()], when=lambda s: s.correct), "before Normalize"),
])  # fmt: skip
def test_bad_arguments(files, make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        learner(files, [make()]).fit(1, cbs=TrackSamples())
