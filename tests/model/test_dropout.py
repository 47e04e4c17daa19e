import jax
import numpy as np

from model.ops.dropout import kept


def test_a_block_is_that_of_the_mask_which_stored_runs_were_trained_with():
    random = np.random.default_rng(0)
    for seed, share in enumerate(random.uniform(size=5).tolist()):
        key, tokens, features = jax.random.key(seed), random.integers(300, size=50), random.integers(77, size=40)
        whole = np.asarray(jax.random.bernoulli(key, share, (300, 77)))
        np.testing.assert_array_equal(kept(key, share, tokens, features, 77), whole[np.ix_(tokens, features)])
