global:
  scrape_interval: 5s

scrape_configs:
  - job_name: pronk
    static_configs:
      - targets: ["pronk:8000"]
