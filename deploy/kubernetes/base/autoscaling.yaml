apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: pronk
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: pronk, app.kubernetes.io/component: server}
  podMetricsEndpoints:
    - {port: http, path: /metrics, interval: 10s}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: pronk
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: pronk}
  minReplicaCount: 1
  maxReplicaCount: 4
  advanced:
    horizontalPodAutoscalerConfig:
      # A replica takes minutes to load, and the queue says nothing of one that is on its way.
      behavior:
        scaleUp:
          policies: [{type: Pods, value: 1, periodSeconds: 300}]
        scaleDown:
          stabilizationWindowSeconds: 900
          policies: [{type: Pods, value: 1, periodSeconds: 300}]
  # A threshold is for each replica, and the trigger that asks for more wins. ../own-namespace fills in the namespace.
  triggers:
    - name: waiting
      type: prometheus
      metadata:
        serverAddress: http://prometheus-operated.monitoring.svc:9090
        query: sum(avg_over_time(vllm:num_requests_waiting{namespace="pronk"}[1m]))
        threshold: "4"
        ignoreNullValues: "false"  # metrics that are missing must not read as an idle server
    # Replicas that keep up have no queue. This keeps them while they are busy.
    - name: running
      type: prometheus
      metadata:
        serverAddress: http://prometheus-operated.monitoring.svc:9090
        query: sum(avg_over_time(vllm:num_requests_running{namespace="pronk"}[1m]))
        threshold: "64"
        ignoreNullValues: "false"
