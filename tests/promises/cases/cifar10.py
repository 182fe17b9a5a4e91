from datamodules import CIFAR10DataModule
from tests import cifar_files
from tests.promises.case import Case


class Cifar10(Case):
    augmented = {"mixup": 0.4, "cutmix": 1.0}
    plain = {"crop": False, "flip": False, "normalize": "unit"}

    def write(self, variant=0):
        cifar_files.write_python(self.folder, *cifar_files.made_up(seed=variant))

    def make(self, **options):
        return CIFAR10DataModule(self.folder, **options)
