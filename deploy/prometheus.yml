# prometheus --config.file=deploy/prometheus.yml
global:
  scrape_interval: 5s

scrape_configs:
  - job_name: quickset
    static_configs:
      - targets: ["127.0.0.1:8000"]
