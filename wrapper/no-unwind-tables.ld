/* The wrapper aborts on a panic and cancels no thread, so nothing reads these. They would be a tenth of its file. */
SECTIONS { /DISCARD/ : { *(.eh_frame) } } INSERT AFTER .text;
