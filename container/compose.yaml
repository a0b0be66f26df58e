# INBOX=/mnt/scanner RESULTS=/srv/gpudcis RUN_AS=$(id -u):$(id -g) docker compose -f container/compose.yaml up -d gpu
# Name `cpu` instead of `gpu` on a machine without one. Add `review` for the review application on 127.0.0.1:8765; its
# access token is $GPUDCIS_TOKEN, or else a new one in `docker compose logs review`.
name: gpudcis

x-appliance: &appliance
  user: ${RUN_AS:?give the uid:gid that may read the slides and write the results}
  read_only: true
  network_mode: none
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped
  logging:
    driver: local
  volumes:
    - type: bind
      source: ${INBOX:?give the directory that slides arrive in}
      target: /data/in
      read_only: true
    - type: bind
      source: ${RESULTS:?give an existing directory for the results}
      target: /data/out
    - kernels:/cache

services:
  gpu:
    <<: *appliance
    image: gpudcis:gpu
    build: {context: .., target: gpu}
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}
  cpu:
    <<: *appliance
    profiles: [cpu]
    image: gpudcis:cpu
    build: {context: .., target: cpu}
  review:
    <<: *appliance
    profiles: [review]
    image: gpudcis:cpu
    build: {context: .., target: cpu}
    command: [serve, /data/out, --host, 0.0.0.0, --allow-host, "${REVIEW_HOST:-localhost}"]
    environment:
      GPUDCIS_TOKEN: ${GPUDCIS_TOKEN:-}
    network_mode: bridge
    ports: ["127.0.0.1:8765:8765"]  # For other machines, put an HTTPS proxy in front and set REVIEW_HOST to its name.
    healthcheck:
      test: [CMD, python, -c, "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8765/health')"]

volumes:
  kernels:
