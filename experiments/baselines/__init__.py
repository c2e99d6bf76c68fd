"""DeepCRF and CSI-RFF, the paper's baselines, as a plugin. Importing it registers the components.

csi2q train --plugin experiments.baselines --config experiments/baselines/deepcrf_config.py \\
    --workdir runs/deepcrf --config.data.path=captures/train
"""

import csi2q_jax
from experiments.baselines.augmentation import FadingAugmentation
from experiments.baselines.contrastive_loss import compute_supervised_contrastive_loss
from experiments.baselines.deepcrf import DeepCRF
from experiments.baselines.front_ends import AlignedCsiFrontEnd, MicroCsiFrontEnd
from experiments.baselines.max_softmax import MaxSoftmaxScorer
from experiments.baselines.nearest_neighbors import NearestNeighborScorer

csi2q_jax.register_front_end("aligned_csi", AlignedCsiFrontEnd)
csi2q_jax.register_extractor("deepcrf", DeepCRF)
csi2q_jax.register_augmentation("deepcrf_fading", FadingAugmentation)
csi2q_jax.register_loss("deepcrf_contrastive", compute_supervised_contrastive_loss)
csi2q_jax.register_scorer("max_softmax", MaxSoftmaxScorer)

csi2q_jax.register_front_end("micro_csi", MicroCsiFrontEnd)
csi2q_jax.register_scorer("csi_rff", NearestNeighborScorer)
