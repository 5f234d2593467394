# Spreads each replica over several nodes: a LeaderWorkerSet takes the Deployment's place, and its pod.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component

resources:
  - group.yaml

patches:
  - target: {kind: Deployment, name: pronk}
    patch: |
      - {op: add, path: /metadata/annotations, value: {config.kubernetes.io/local-config: "true"}}  # left out of the build
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --nnodes=$(LWS_GROUP_SIZE)}
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --node-rank=$(LWS_WORKER_INDEX)}
  - target: {kind: ScaledObject}
    patch: |
      - op: replace
        path: /spec/scaleTargetRef
        value: {apiVersion: leaderworkerset.x-k8s.io/v1, kind: LeaderWorkerSet, name: pronk-nodes}

replacements:
  - source: {kind: Deployment, name: pronk, fieldPath: spec.template}
    targets:
      - select: {kind: LeaderWorkerSet}
        fieldPaths: [spec.leaderWorkerTemplate.leaderTemplate, spec.leaderWorkerTemplate.workerTemplate]
        options: {create: true}

# Unlike `patches`, these run after `replacements`.
transformers:
  - roles.yaml
