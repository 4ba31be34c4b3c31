//! A stopped thread's registers, as far as they make up a system call.

use rustix::io::Result;

use crate::calls::Syscall;
use crate::sys;

/// Places in `user_regs_struct`.
#[cfg(target_arch = "x86_64")]
mod layout {
    pub const COUNT: usize = 27;
    pub const NUMBER: usize = 15;
    pub const ARGUMENTS: [usize; 6] = [14, 13, 12, 7, 9, 8];
    pub const RESULT: usize = 10;
    pub const NEXT_INSTRUCTION: usize = 16;
    pub const INSTRUCTION_LENGTH: u64 = 2;
}

#[cfg(target_arch = "aarch64")]
mod layout {
    pub const COUNT: usize = 34;
    pub const NUMBER: usize = 8;
    pub const ARGUMENTS: [usize; 6] = [0, 1, 2, 3, 4, 5];
    pub const RESULT: usize = 0;
    pub const NEXT_INSTRUCTION: usize = 32;
    pub const INSTRUCTION_LENGTH: u64 = 4;
}

const GENERAL: usize = 1;
/// On arm64, the call that is about to run is not changed through the register that named it.
const ARM_SYSTEM_CALL: usize = 0x404;
const IS_ARM: bool = cfg!(target_arch = "aarch64");

#[derive(Clone, Copy)]
pub struct Registers([u64; layout::COUNT]);

impl Registers {
    pub fn read(tid: i32) -> Result<Self> {
        let mut registers = [0; layout::COUNT];
        sys::transfer_registers(tid, GENERAL, &mut registers, false)?;
        Ok(Self(registers))
    }

    pub fn write(mut self, tid: i32) -> Result<()> {
        sys::transfer_registers(tid, GENERAL, &mut self.0, true)
    }

    pub fn syscall(&self) -> Syscall {
        Syscall { number: self.get(layout::NUMBER) as i64, arguments: layout::ARGUMENTS.map(|place| self.get(place)) }
    }

    pub fn result(&self) -> i64 {
        self.get(layout::RESULT) as i64
    }

    /// gVisor stops once more before a call runs, where Linux stops only after it.
    pub fn is_before_call(&self) -> bool {
        if IS_ARM { self.get(7) == 0 } else { self.result() == -i64::from(libc::ENOSYS) }
    }

    /// Has the thread, which is stopped before a call, make this one in its place.
    pub fn replace_call(mut self, tid: i32, call: Syscall) -> Result<()> {
        for (place, value) in layout::ARGUMENTS.into_iter().zip(call.arguments) {
            self = self.with(place, value);
        }
        self.with_number(tid, call.number)?.write(tid)
    }

    /// Has the thread, which is stopped before a call, get this error in its place.
    pub fn skip_call(self, tid: i32, errno: i32) -> Result<()> {
        self.with_number(tid, -1)?.with_result(-i64::from(errno)).write(tid)
    }

    pub fn with_result(self, result: i64) -> Self {
        self.with(layout::RESULT, result as u64)
    }

    /// As they were just before the call's instruction, so that the thread makes the call again.
    pub fn rewound(self) -> Self {
        let rewound = self.with(
            layout::NEXT_INSTRUCTION,
            self.get(layout::NEXT_INSTRUCTION).wrapping_sub(layout::INSTRUCTION_LENGTH),
        );
        if IS_ARM { rewound } else { rewound.with_result(self.syscall().number) }
    }

    fn with_number(self, tid: i32, number: i64) -> Result<Self> {
        if IS_ARM {
            sys::transfer_registers(tid, ARM_SYSTEM_CALL, &mut [number as i32], true)?;
            return Ok(self);
        }
        Ok(self.with(layout::NUMBER, number as u64))
    }

    fn get(&self, place: usize) -> u64 {
        self.0.get(place).copied().unwrap_or_default()
    }

    fn with(mut self, place: usize, value: u64) -> Self {
        if let Some(register) = self.0.get_mut(place) {
            *register = value;
        }
        self
    }
}
