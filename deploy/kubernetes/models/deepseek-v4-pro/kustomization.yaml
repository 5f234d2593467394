namespace: deepseek-v4-pro
resources: [../../base]
transformers: [../../own-namespace]

patches:
  - target: {kind: Deployment, name: pronk}
    patch: |
      - {op: add, path: /spec/template/spec/containers/0/args/0, value: deepseek-ai/DeepSeek-V4-Pro}
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --tensor-parallel-size=8}
      - {op: add, path: /spec/template/spec/containers/0/resources/limits, value: {nvidia.com/gpu: 8}}
  - target: {kind: PersistentVolumeClaim}
    patch: |
      - {op: add, path: /spec/resources, value: {requests: {storage: 1000Gi}}}
