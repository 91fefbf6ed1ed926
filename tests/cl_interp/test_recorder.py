import pytest
import torch
from torch.utils.data import DataLoader

import cl_interp
from cl_interp import InputError, Recorder
from tests.cl_interp import pictures


def learn(model, task):
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    for _ in range(3):
        for images, labels in DataLoader(task.train, batch_size=20, shuffle=True):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()


def test_recording_does_not_change_the_training_and_leaves_a_complete_study(tmp_path):
    tasks, weights = pictures.tasks(), []
    for recorder in (None, Recorder(tmp_path, tasks, scenario="class", analyses=["probes"])):
        model = pictures.convnet()
        for index, task in enumerate(tasks):
            learn(model, task)
            if recorder:
                recorder.record(model, replayed=[0, 1] * bool(index))
                assert len(cl_interp.Context.open(tmp_path).accuracy()) == index + 1
        weights.append(model[-1].weight)
    assert torch.equal(*weights)
    summary = cl_interp.run(tmp_path, tmp_path).summary
    inputs, labels = tasks[0].test.tensors
    expected = (model.eval()(inputs)[:, :6].argmax(1) == labels).double().mean()
    assert summary["accuracy"][2][0] == pytest.approx(expected.item())
    assert len(summary["accounts"]) == 2 and "repair" in summary


def test_a_restarted_job_goes_on_and_a_new_one_overwrites_no_weights(tmp_path):
    study = pictures.trained()
    first = Recorder(tmp_path, study.tasks, scenario="class", analyses=[])
    with pytest.raises(InputError, match="never recorded"):
        first.record(study.checkpoints[1], task=1)
    first.record(study.checkpoints[0])
    first.record(study.checkpoints[1])
    second = Recorder(tmp_path, study.tasks, scenario="class", analyses=[])
    second.record(study.checkpoints[2], task=2)
    assert (
        second.run().summary["accuracy"] == cl_interp.record(study, tmp_path / "whole").accuracy()
    )
    saved = (tmp_path / "checkpoints/task_0.safetensors").read_bytes()
    Recorder(tmp_path, study.tasks, scenario="class").record(pictures.vit())
    assert [path.read_bytes() for path in tmp_path.glob("checkpoints/task_0.*.kept")] == [saved]


def test_a_lightning_callback_records(tmp_path):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = pictures.convnet()

        def forward(self, images):
            return self.net(images)

        def training_step(self, batch):
            return torch.nn.functional.cross_entropy(self(batch[0]), batch[1])

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), lr=1e-2)

    class Record(lightning.Callback):
        def on_train_end(self, trainer, module):
            if trainer.is_global_zero:
                recorder.record(module)

    tasks, module = pictures.tasks()[:2], Module()
    recorder = Recorder(tmp_path, tasks, scenario="task")
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    for task in tasks:
        trainer = lightning.Trainer(max_epochs=3, callbacks=[Record()], accelerator="cpu", **quiet)
        trainer.fit(module, DataLoader(task.train, batch_size=20))
    inputs, labels = tasks[0].test.tensors
    expected = (module.eval()(inputs)[:, :2].argmax(1) == labels).double().mean()
    assert cl_interp.Context.open(tmp_path).accuracy()[1][0] == pytest.approx(expected.item())


def test_a_call_that_failed_can_be_made_again(tmp_path):
    study = pictures.trained()
    recorder = Recorder(tmp_path, study.tasks, scenario="class")
    with pytest.raises(InputError, match="fails on inputs"):
        recorder.record(torch.nn.Linear(5, 2))
    recorder.record(study.checkpoints[0])
    assert len(recorder.study.checkpoints) == 1


def test_a_restart_does_not_take_an_earlier_experiments_checkpoint(tmp_path):
    study = pictures.trained(pictures.convnet)
    first = Recorder(tmp_path, study.tasks, scenario="class")
    for model in study.checkpoints[:2]:
        first.record(model)
    Recorder(tmp_path, study.tasks, scenario="class").record(pictures.convnet())
    with pytest.raises(InputError, match="Task 1 was never recorded in this run"):
        Recorder(tmp_path, study.tasks, scenario="class").record(study.checkpoints[2], task=2)


def test_a_snapshot_runs_its_own_weights_in_float32_or_is_refused(tmp_path):
    tasks, model = pictures.tasks()[:2], pictures.convnet().eval()
    expected, plain = model(tasks[0].test.tensors[0]).detach(), model[1].forward
    model[1].forward = torch.autocast("cpu")(plain)
    model[2].register_forward_hook(lambda *given: given[2].float())
    recorder = Recorder(tmp_path, tasks, scenario="task", analyses=[])
    recorder.record(model)
    model[1][0].weight.data *= -1
    with torch.autocast("cpu"):
        recorder.record(model)
    stored = cl_interp.Context.open(tmp_path).logits(0, 0, "test")
    torch.testing.assert_close(stored, expected, atol=1e-5, rtol=0)
    model[1].forward = lambda x: plain(x)
    with pytest.raises(InputError, match="still runs weights outside it"):
        recorder.record(model, task=1)
