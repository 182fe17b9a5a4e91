import math

import fsspec
import pytest


@pytest.mark.parametrize("fault", ["500", "503", "cut", "down"])
def test_the_server_counts_and_fails_as_it_is_told(s3, fault):
    url, system = s3.put("a/b.bin", b"x" * 1000), fsspec.filesystem("s3", **s3.options)
    assert system.cat_file(url, start=0, end=100) == b"x" * 100
    assert (len(s3.requests), s3.bytes_sent) == (1, 100)
    s3.fail(fault, 2)
    assert system.cat_file(url, start=0, end=1000) == b"x" * 1000
    assert (len(s3.requests), s3.faults_left) == (4, 0)
    s3.fail(fault, math.inf)
    with pytest.raises(Exception, match=r"500|503|payload|closed"):
        system.cat_file(url, start=0, end=1000)
