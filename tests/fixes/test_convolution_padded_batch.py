import pytest

import pytensor.tensor as pt


@pytest.mark.parametrize("options", [{"mode": "same"}, {"boundary": "wrap"}])
def test_padded_image_keeps_broadcast_batch_axis(options):
    images, kernels = pt.dtensor3("images"), pt.dtensor3("kernels")
    output = pt.signal.convolve2d(images[:, None], kernels[None], **options)
    assert output.owner.inputs[0].type.broadcastable[:2] == (False, True)
