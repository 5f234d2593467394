namespace: deepseek-v4-flash
resources: [../../base]
transformers: [../../own-namespace]

patches:
  - target: {kind: Deployment, name: pronk}
    patch: |
      - {op: add, path: /spec/template/spec/containers/0/args/0, value: deepseek-ai/DeepSeek-V4-Flash}
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --tensor-parallel-size=4}
      - {op: add, path: /spec/template/spec/containers/0/resources/limits, value: {nvidia.com/gpu: 4}}
  - target: {kind: PersistentVolumeClaim}
    patch: |
      - {op: add, path: /spec/resources, value: {requests: {storage: 200Gi}}}
