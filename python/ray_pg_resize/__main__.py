from ray_pg_resize.cli.main import main

main(prog_name="ray-pg-resize")
