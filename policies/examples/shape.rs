//! Prints the shape of each script, for `wrappers.toml`: `cargo run --example shape python read.py edit.py`.

fn main() -> std::io::Result<()> {
    let mut arguments = std::env::args().skip(1);
    let language = arguments.next().unwrap_or_default();
    for file in arguments {
        let shape = sandgate_policies::shape(&language, &std::fs::read_to_string(&file)?);
        println!("{} {file}", shape.unwrap_or_default());
    }
    Ok(())
}
