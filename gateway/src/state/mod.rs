//! What calls share: the store, the policies and the keys. Each is read from memory and refreshed beside the calls, so
//! that nothing on a call's way waits for a reload.

mod archive;
mod keys;
mod policies;
mod port_key;
mod proof;
mod records;
mod secret;
mod starts;
mod vault;

pub use self::keys::{Claims, ExecClaim, Keys, generate_key_file};
pub use self::policies::{Policies, SETTLING, open_pushed};
pub use self::records::{ADMINISTRATION, Records, store_failed};
pub use self::secret::Secret;
pub use self::starts::{Start, Starts};
pub use self::vault::{OpenSandbox, Process, Prompt, Vault, Vaults};
