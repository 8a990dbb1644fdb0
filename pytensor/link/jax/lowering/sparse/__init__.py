"""Rules for CSR and CSC matrices on the device. Ops with no rule here run on the host."""

from pytensor.link.jax.lowering.sparse import products, structure
