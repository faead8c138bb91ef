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


SELDOM = """
%body (p: f32[100]) -> f32[100] {
  %p = f32[100] parameter(0)
  ROOT %twice = f32[100] add(%p, %p)
}
%asks (q: f32[100]) -> pred[] {
  ROOT %yes = pred[] constant(true)
}
ENTRY %main (x: f32[100]) -> f32[100] {
  %x = f32[100] parameter(0)
  ROOT %loop = f32[100] while(%x), condition=%asks, body=%body, metadata={op_name="a/measure/while"}
}
"""


def test_a_named_loop_counts_as_often_as_it_is_said_to_run():
    turns = ({}, {"refresh": 1}, {"measure": 0.25})
    assert [hlo.count(SELDOM, turns=own)["bytes"] for own in turns] == [0, 0, 300]


def test_a_kernel_reads_only_the_slice_that_it_takes():
    assert hlo.count(SLICE_IN_A_KERNEL)["bytes"] == 2 * 100 * 4 + 4 + 2 * 100 * 2
