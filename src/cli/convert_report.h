/* Printing what a conversion cost, and what to do about it. */
#ifndef WH_CLI_CONVERT_REPORT_H
#define WH_CLI_CONVERT_REPORT_H

#include "convert/conversion.h"

void convert_print_text(const wh_conversion_desc *desc, const char *folder,
                        const wh_conversion_report *r);
wh_status convert_print_json(const wh_conversion_desc *desc, const wh_conversion_report *r);

#endif
