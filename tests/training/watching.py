import copy

from pytorch_lightning import Callback

from tests.support import changed, trained


class Watch(Callback):
    """Keeps the state before the first step and after each one, and each step's images."""

    def __init__(self):
        self.states, self.images, self.rates, self.scales = [], [], [], []

    def on_train_start(self, trainer, module):
        self.states.append(copy.deepcopy(module.network.state_dict()))

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        self.on_train_start(trainer, module)
        self.images.append(batch["img"])
        self.rates.append(outputs["lr"])

    def on_before_backward(self, trainer, module, loss):
        self.scales.append(module.network.quantizer("model.1").grid().scale.item())

    def moving_steps(self, suffix):
        pairs = zip(self.states, self.states[1:], strict=False)
        return [step for step, pair in enumerate(pairs) if any(changed(*pair, suffix))]

    def changed(self, suffix):
        return changed(self.states[0], self.states[-1], suffix)


def watched(folder, *overrides):
    watch = Watch()
    watch.network = trained(folder, *overrides, callbacks=[watch])
    return watch
