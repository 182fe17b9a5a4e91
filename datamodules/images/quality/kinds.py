"""What images are flagged as, and from which score by default. A higher score is worse."""

NEAR_DUPLICATE, LEAK, SUSPECT_LABEL = "near_duplicate", "leak", "suspect_label"

THRESHOLDS = {
    "low_resolution": 2.0,
    "blurry": 2.1,
    "noisy": 2.75,
    "overexposed": 0.39,
    "dark": 0.7,
    "blank": 0.35,
    "odd_aspect_ratio": 3.0,
    NEAR_DUPLICATE: 0.5,
    SUSPECT_LABEL: 0.6,
}
KINDS = (*THRESHOLDS, LEAK)
