/* The wrapper aborts on a panic and cancels no thread, so nothing reads these. They would be a tenth of its file.
   The C runtime's start-up code refers to its own, which only mark the table's start and end. */
SECTIONS { /DISCARD/ : { *(EXCLUDE_FILE(*crtbegin*.o *crtend*.o) .eh_frame) } } INSERT AFTER .text;
