"""litdata and WebDataset on the S3 server, with the quickest decoding that we found for them."""

import os
import random
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import DataLoader

from benchmarks.image_folder_peers import one_opencv_thread

os.environ["LITDATA_DISABLE_VERSION_CHECK"] = "1"  # It would ask a package index.
SHARD_BYTES = 32 << 20


def shuffled_photos(folder):
    """Both peers advise shuffling once before writing."""
    paths = sorted(Path(folder).glob("*/*.jpg"))
    classes = sorted({path.parent.name for path in paths})
    random.Random(0).shuffle(paths)
    return ((path.read_bytes(), classes.index(path.parent.name)) for path in paths)


def write_litdata(folder, items, **options):
    from litdata.streaming import Cache

    if not (folder / "index.json").exists():
        folder.mkdir(parents=True, exist_ok=True)
        cache = Cache(str(folder), **options or {"chunk_bytes": SHARD_BYTES})
        for number, item in enumerate(items):
            cache[number] = item
        cache.done()
        cache.merge()


def write_webdataset(folder, photos):
    import webdataset

    if not folder.exists():
        folder.mkdir(parents=True)
        with webdataset.ShardWriter(f"{folder}/%04d.tar", maxsize=SHARD_BYTES, verbose=0) as tars:
            for number, (jpeg, label) in enumerate(photos):
                tars.write({"__key__": str(number), "jpg": jpeg, "cls": label})


class Crop:
    """libjpeg-turbo, and OpenCV's resize without antialiasing, straight to uint8."""

    def __init__(self, size):
        self.size = size

    def __call__(self, sample):
        import cv2
        import simplejpeg

        image = simplejpeg.decode_jpeg(sample[0])
        height, width = image.shape[:2]
        area = height * width * random.uniform(0.08, 1)
        ratio = (4 / 3) ** random.uniform(-1, 1)
        rows, columns = (
            min(int((area / ratio) ** 0.5), height),
            min(int((area * ratio) ** 0.5), width),
        )
        top, left = random.randint(0, height - rows), random.randint(0, width - columns)
        image = cv2.resize(image[top : top + rows, left : left + columns], (self.size, self.size))
        return torch.from_numpy(cv2.flip(image, 1) if random.random() < 0.5 else image), int(
            sample[1]
        )


def litdata_loader(url, local, batch_size, workers, collate=None, **options):
    from litdata import StreamingDataset
    from litdata.streaming import downloader

    downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True  # Its quickest client expects TLS.

    dataset = StreamingDataset(
        url,
        cache_dir=str(local),
        shuffle=True,
        max_pre_download=4,
        max_cache_size="100GB",
        storage_options={"endpoint_url": os.environ["AWS_ENDPOINT_URL"]},
        **options,
    )
    # Its StreamingDataLoader only adds resuming, at some cost for each batch.
    return DataLoader(
        dataset,
        batch_size,
        num_workers=workers,
        collate_fn=collate,
        worker_init_fn=one_opencv_thread,
    )


def with_labels(windows):
    """The least that a model takes. Our batches have an attention mask too."""
    ids = torch.from_numpy(np.array(windows).astype(np.int64))
    return {"input_ids": ids, "labels": ids.clone()}


def litdata_tokens(url, local, batch_size, workers, seq_len):
    from litdata import TokensLoader

    return litdata_loader(
        url, local, batch_size, workers, with_labels, item_loader=TokensLoader(seq_len)
    )


def write_litdata_tokens(folder, pieces):
    from litdata import TokensLoader

    pieces = (np.asarray(piece) for piece in pieces)
    write_litdata(folder, pieces, chunk_bytes=SHARD_BYTES, item_loader=TokensLoader())


def webdataset_loader(bucket, keys, local, batch_size, workers, size):
    """It reads signed URLs, and keeps the shards on the local disk for the second epoch."""
    import boto3
    import webdataset
    from botocore.config import Config

    config = Config(signature_version="s3v4")
    client = boto3.client("s3", endpoint_url=os.environ["AWS_ENDPOINT_URL"], config=config)
    signed = (
        client.generate_presigned_url("get_object", {"Bucket": bucket, "Key": key}) for key in keys
    )
    local.mkdir(parents=True, exist_ok=True)
    dataset = (
        webdataset.WebDataset(list(signed), shardshuffle=len(keys), cache_dir=str(local))
        .shuffle(1000)
        .to_tuple("jpg", "cls")
        .map(Crop(size))
    )
    return DataLoader(
        dataset,
        batch_size,
        num_workers=workers,
        persistent_workers=True,
        worker_init_fn=one_opencv_thread,
    )
