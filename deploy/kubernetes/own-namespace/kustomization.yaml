# Models list this under `transformers`, which run once `namespace` has been applied.
resources:
  - replacement.yaml
