use clap::Parser;

fn main() -> anyhow::Result<()> {
    let args = spread_controller::Args::parse();
    args.common.init_logging();
    // One thread keeps up with the API server, and more would each bring an allocator arena.
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(spread_controller::run(args));
    // The search of a hook's reply cannot be interrupted, and is not worth waiting for.
    runtime.shutdown_background();
    result
}
