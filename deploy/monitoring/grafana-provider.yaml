apiVersion: 1
providers:
  - name: Pronk
    type: file
    options:
      path: /etc/grafana/dashboards
