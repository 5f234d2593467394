"""`recurrent_kda` in torch, to stand in for that Gluon kernel on a CPU, so that the kernels around it are tested."""

from pronk_kernels.kda.attention import kda_reference


def recurrent_kda(slots, inputs, weights, layout, out):
    states = slots.states.clone()
    results = kda_reference(states, slots.tails, inputs, weights, layout, slots.writes)
    for rows, span in layout.sequences():
        if not span.tiles:
            own = [span.slot, span.snapshot_slot]
            out[rows], slots.states[own] = results[rows], states[own]


def install(patch):
    patch.setattr("pronk_kernels.kda.attention.recurrent_kda", recurrent_kda)
