resources: [../../deepseek-v4-pro]

patches:
  - target: {kind: Deployment, name: pronk}
    patch: |
      - {op: replace, path: /spec/template/spec/nodeSelector/nvidia.com~1gpu.product, value: NVIDIA-H100-80GB-HBM3}
      - {op: replace, path: /spec/template/spec/containers/0/args/2, value: --tensor-parallel-size=16}
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --enable-expert-parallel}
