from ddp_smoke.observer.command import main

main()
