"""The names of the published data sets, which need no heavy import."""

# Each builder's module and class under `builders`, and its configs with the default first.
BUILDERS = {
    "simulated_iq": ("simulated", "SimulatedIq", ()),
    "simulated_csi": ("simulated", "SimulatedCsi", ("ls", "mmse")),
    "wisig_iq": ("wisig", "WisigIq", ("paper", "paper_equalised", "all")),
    "wisig_csi": ("wisig", "WisigCsi", ("paper", "all")),
    "csi2q_lab": ("authors", "Csi2qLab", ("cim", "no_cim")),
    "csi2q_wild": ("authors", "Csi2qWild", ("cim", "no_cim")),
    "csi2q_wisig": ("authors", "Csi2qWisig", ("cim", "no_cim")),
    "smorffi_iq": ("smorffi", "SmorffiIq", ()),
    "smorffi_csi": ("smorffi", "SmorffiCsi", ("ls", "mmse")),
    "home": ("public", "Home", ()),
    "drones": ("public", "Drones", ()),
    "mesh": ("public", "Mesh", ()),
    "lab30": ("public", "Lab30", ("sampled", "all")),
    "moved": ("public", "Moved", ("sampled", "all")),
    "campus": ("public", "Campus", ("sampled", "all")),
}
DATASETS = tuple(
    name
    for builder, (_, _, configs) in BUILDERS.items()
    for name in (builder, *(f"{builder}/{config}" for config in configs))
)
# The downloaded sets, which can also be exported as data directories.
TASKS = tuple(name for name, (module, _, _) in BUILDERS.items() if module == "public")
