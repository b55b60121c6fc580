from triton_attention import attention

from sdpa_harness import assert_conforms


def test_attention(sdpa_case):
    assert_conforms(attention, sdpa_case)
