# prometheus --config.file=deploy/prometheus.yml --web.listen-address=127.0.0.1:9090
global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: quickset
    static_configs:
      # List each replica, not the proxy in front of them. /metrics needs no API key.
      - targets: ["127.0.0.1:8000"]
