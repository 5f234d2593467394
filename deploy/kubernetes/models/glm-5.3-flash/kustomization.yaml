namespace: glm-5-3-flash
resources: [../../base]
transformers: [../../own-namespace]

patches:
  - target: {kind: Deployment, name: pronk}
    patch: |
      - {op: add, path: /spec/template/spec/containers/0/args/0, value: zai-org/GLM-5.3-Flash}
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --tensor-parallel-size=4}
      - {op: add, path: /spec/template/spec/containers/0/resources/limits, value: {nvidia.com/gpu: 4}}
  - target: {kind: PersistentVolumeClaim}
    patch: |
      - {op: add, path: /spec/resources, value: {requests: {storage: 400Gi}}}
