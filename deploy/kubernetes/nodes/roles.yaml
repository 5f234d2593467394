# How the leader's pod and a worker's differ.
apiVersion: builtin
kind: PatchTransformer
metadata:
  name: roles
target: {kind: LeaderWorkerSet}
patch: |
  # Node 0 listens at once, when its name may not yet resolve. The others wait for the name.
  - op: add
    path: /spec/leaderWorkerTemplate/leaderTemplate/spec/containers/0/env/-
    value: {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
  - op: add
    path: /spec/leaderWorkerTemplate/leaderTemplate/spec/containers/0/args/-
    value: --master-addr=$(POD_IP)
  - op: add
    path: /spec/leaderWorkerTemplate/workerTemplate/spec/containers/0/args/-
    value: --master-addr=$(LWS_LEADER_ADDRESS)
  # Workers serve no HTTP, so nothing may probe them, scrape them or route to them.
  - op: replace
    path: /spec/leaderWorkerTemplate/workerTemplate/metadata/labels/app.kubernetes.io~1component
    value: worker
  - {op: remove, path: /spec/leaderWorkerTemplate/workerTemplate/spec/containers/0/ports}
  - {op: remove, path: /spec/leaderWorkerTemplate/workerTemplate/spec/containers/0/startupProbe}
  - {op: remove, path: /spec/leaderWorkerTemplate/workerTemplate/spec/containers/0/readinessProbe}
  - {op: remove, path: /spec/leaderWorkerTemplate/workerTemplate/spec/containers/0/livenessProbe}
