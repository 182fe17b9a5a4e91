import signal

import pytest
import torch

from recipes.command_line.callbacks import SaveForResume
from tests.loading.resume.support import Sensitive, data, fit
from tests.recipes.command_line.support import ARRAYS, run, stopped, weights

SET_UP = (
    *ARRAYS,
    *("--trainer.max_epochs=3", "--trainer.gradient_clip_val=0.01", "--seed_everything=4"),
    *("--effective_batch_size=16", "--lr_scaling=linear"),
    '--data.augment=[{"class_path": "MixUp"}]',
    '--trainer.callbacks=[{"class_path": "LearningRateMonitor"}]',
)


def test_a_stopped_recipe_goes_on_from_its_checkpoint_alone(project):
    unbroken = run("fit", *SET_UP)
    assert len(list(project.rglob("*.ckpt"))) == 1
    handler = signal.getsignal(signal.SIGINT)
    first = stopped(*SET_UP, by=signal.SIGINT)
    assert signal.getsignal(signal.SIGINT) is handler
    second = stopped(f"--ckpt_path={first}", after_steps=7)
    resumed = run("fit", f"--ckpt_path={second}")
    assert resumed.current_epoch == 3 and torch.equal(weights(resumed), weights(unbroken))


@pytest.mark.filterwarnings("ignore:Be aware that")
def test_a_run_is_saved_by_time_and_keeps_only_the_latest_until_it_ends(tmp_path):
    class Killed(Sensitive):
        def on_train_batch_end(self, *_):
            if len(self.seen) == last_batch:
                raise MemoryError

    def timed_fit(checkpoint=None):
        model = Killed()
        saver = SaveForResume(minutes=2, clock=lambda: 30 * len(model.seen))
        options = {"default_root_dir": tmp_path, "callbacks": [saver]}
        return fit(model, data(), checkpoint, **options).values()

    last_batch = 12
    with pytest.raises(MemoryError):
        timed_fit()
    (saved,) = (tmp_path / "checkpoints").iterdir()
    assert saved.name == "running-step=5.ckpt"
    last_batch = None
    assert torch.equal(timed_fit(saved), fit(Sensitive(), data()).values())
    assert list((tmp_path / "checkpoints").iterdir()) == [saved]
