"""Other libraries' loaders, each doing a random resized crop and a flip at its best settings."""

import numpy as np
import torch
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

MEAN, STD = np.array((0.485, 0.456, 0.406)), np.array((0.229, 0.224, 0.225))


def read_with_opencv(path):
    import cv2

    return cv2.imread(path, cv2.IMREAD_COLOR_RGB)


def one_opencv_thread(worker):
    import cv2

    cv2.setNumThreads(0)


def shuffled_loader(dataset, batch_size, workers, **options):
    return DataLoader(
        dataset, batch_size, shuffle=True, num_workers=workers, persistent_workers=True, **options
    )


def read_as_tensor(path):
    from torchvision.io import decode_image

    return decode_image(path, mode="RGB")


def torchvision_loader(folder, size, batch_size, workers, **options):
    """uint8 tensors throughout, which is what its performance guide advises."""
    crop = v2.Compose([v2.RandomResizedCrop(size, antialias=True), v2.RandomHorizontalFlip()])
    return shuffled_loader(
        ImageFolder(folder, crop, loader=read_as_tensor), batch_size, workers, **options
    )


def pillow_loader(folder, size, batch_size, workers):
    """`ImageFolder` as it comes, decoding with Pillow."""
    steps = [v2.RandomResizedCrop(size), v2.RandomHorizontalFlip(), v2.PILToTensor()]
    return shuffled_loader(ImageFolder(folder, v2.Compose(steps)), batch_size, workers)


class _Albumentations:
    def __init__(self, size):
        import albumentations as A

        self.pipeline = A.Compose([A.RandomResizedCrop((size, size)), A.HorizontalFlip()])

    def __call__(self, image):
        return torch.from_numpy(self.pipeline(image=image)["image"])


def albumentations_loader(folder, size, batch_size, workers):
    """Decoded by OpenCV, and resized without antialiasing, which is its default and its fastest."""
    dataset = ImageFolder(folder, _Albumentations(size), loader=read_with_opencv)
    return shuffled_loader(dataset, batch_size, workers, worker_init_fn=one_opencv_thread)


class DaliLoader:
    """Decodes only the crop. On a GPU it also normalises, and yields torch tensors."""

    def __init__(self, folder, size, batch_size, workers, gpu=False):
        from nvidia.dali import fn, pipeline_def, types

        @pipeline_def(batch_size=batch_size, num_threads=workers, device_id=0 if gpu else None)
        def graph():
            files, labels = fn.readers.file(
                file_root=str(folder), random_shuffle=True, name="files"
            )
            crops = fn.decoders.image_random_crop(files, device="mixed" if gpu else "cpu")
            if not gpu:
                images = fn.resize(crops, size=(size, size))
                return fn.flip(images, horizontal=fn.random.coin_flip()), labels
            return fn.crop_mirror_normalize(
                fn.resize(crops, size=(size, size)),
                mean=(255 * MEAN).tolist(),
                std=(255 * STD).tolist(),
                mirror=fn.random.coin_flip(),
                output_layout="HWC",
                dtype=types.FLOAT,
            ), labels

        self.pipeline, self.gpu = graph(), gpu
        self.pipeline.build()
        self.steps = self.pipeline.epoch_size("files") // batch_size
        if gpu:
            from nvidia.dali.plugin.pytorch import DALIGenericIterator

            self.batches = DALIGenericIterator(self.pipeline, ["x", "y"])

    def __iter__(self):
        for _ in range(self.steps):
            if self.gpu:
                (batch,) = next(self.batches)
                yield batch["x"].permute(0, 3, 1, 2), batch["y"]
            else:
                yield self.pipeline.run()


def write_ffcv(folder, path, mode, workers, quality=90, opencv=False):
    from ffcv.fields import IntField, RGBImageField
    from ffcv.writer import DatasetWriter

    fields = {"image": RGBImageField(mode, jpeg_quality=quality), "label": IntField()}
    dataset = ImageFolder(folder, loader=read_with_opencv) if opencv else ImageFolder(folder)
    DatasetWriter(str(path), fields, num_workers=workers).from_indexed_dataset(dataset)


def ffcv_loader(path, size, batch_size, workers, floats):
    from ffcv import transforms as T
    from ffcv.fields.decoders import IntDecoder, RandomResizedCropRGBImageDecoder
    from ffcv.loader import Loader, OrderOption

    image = [RandomResizedCropRGBImageDecoder((size, size)), T.RandomHorizontalFlip()]
    if floats:
        image.append(T.NormalizeImage(255 * MEAN, 255 * STD, np.float32))
    pipelines = {
        "image": [*image, T.ToTensor(), T.ToTorchImage()],
        "label": [IntDecoder(), T.ToTensor(), T.Squeeze()],
    }
    return Loader(
        str(path),
        batch_size,
        workers,
        order=OrderOption.RANDOM,
        pipelines=pipelines,
        drop_last=False,
    )
