"""The counts on which the modelled times rest."""

from benchmarks import hlo

SLICE_IN_A_KERNEL = """
%narrow (all: f32[40,100], at: s32[]) -> f16[2,100] {
  %all = f32[40,100]{1,0} parameter(0)
  %at = s32[] parameter(1)
  %some = f32[2,100]{1,0} dynamic-slice(%all, %at, %at), dynamic_slice_sizes={2,100}
  ROOT %half = f16[2,100]{1,0} convert(%some)
}

ENTRY %main (stack: f32[40,100], index: s32[]) -> f16[2,100] {
  %stack = f32[40,100]{1,0} parameter(0)
  %index = s32[] parameter(1)
  ROOT %loop_convert_fusion = f16[2,100]{1,0} fusion(%stack, %index), kind=kLoop, calls=%narrow
}
"""


def test_a_kernel_reads_only_the_slice_that_it_takes():
    assert hlo.count(SLICE_IN_A_KERNEL)["bytes"] == 2 * 100 * 4 + 4 + 2 * 100 * 2
