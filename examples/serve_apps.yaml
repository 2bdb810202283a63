# From this folder: serve run serve_apps.yaml
applications:
  - name: model
    route_prefix: /model
    import_path: serve_app:model
    deployments:
      - name: Model
        autoscaling_config: {min_replicas: 1, max_replicas: 4}
        ray_actor_options:
          num_cpus: 0.5
          runtime_env:
            env_vars:
              RAY_PG_RESIZE_STRATEGY: spread
              RAY_PG_RESIZE_HEADROOM: 1
              RAY_PG_RESIZE_PRIORITY: 10

  - name: tokenizer
    route_prefix: /tokenize
    import_path: serve_app:tokenizer
    deployments:
      - name: Tokenizer
        num_replicas: 2
        ray_actor_options:
          num_cpus: 0.25
          runtime_env:
            env_vars:
              RAY_PG_RESIZE_STRATEGY: strict_pack
              RAY_PG_RESIZE_GROUP: text
